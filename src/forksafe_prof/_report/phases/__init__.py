"""The phases of a model's loop: data, forward, backward, the optimizer, evaluation and so on."""
