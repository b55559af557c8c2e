"""The stages composed: recipes, training, scoring, replay and the model file."""
