"""Fine-tuning that needs a whole model at hand: scoring generated answers, and classifiers."""
