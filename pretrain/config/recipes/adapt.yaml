# Specialise the model of --init-from. The run chooses how, as it does with no recipe: see docs/recipes.md.
init_from: ???
