"""What a new run chooses for the settings that were left open. docs/recipes.md has the rules, and their evidence."""
