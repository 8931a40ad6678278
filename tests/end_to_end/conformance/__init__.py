"""Every public name of Keras's training API, in a small model, against stock Keras.

`programs.py` runs one program, and `catalog.py` gathers one for each name from the other modules.
`verdicts.py` says which do not equal stock Keras, and `../test_conformance.py` compares.
"""
