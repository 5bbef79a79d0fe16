"""The parts of the model compiler that do not depend on a framework. Nothing here imports torch."""
