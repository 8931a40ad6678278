"""Every public name of Keras's training API, in a small model, against stock Keras.

`programs.py` runs one program. `layers.py`, `objectives.py` and `training.py` hold a program for
each name, `verdicts.py` says which do not equal stock Keras, and `../test_conformance.py` compares.
"""
