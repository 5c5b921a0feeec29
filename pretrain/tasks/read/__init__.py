"""Users' labelled files: tables, tagged sentences, queries with their passages, and minimal pairs."""
