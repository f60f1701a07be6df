"""Files, arrays and iterables to samples that fit a model's inputs.

A sample goes through these stages, each in the file of its name:

1. `finding`: a path, folder or glob gives a list of files.
2. `decoding`: the files give a table, with a column of arrays for each input. `sources` does so for Python objects.
3. `preprocessing`: resizing, cropping and normalization.
4. `fitting`: each array gets its input's axes and type, and a fixed batch is filled.
5. `splits`: the samples are divided among calibration, the guard and verification.
6. `store`: a sample is decoded when it is first used, and later passes read it from a temporary file.

The store holds an image as resized 8-bit pixels, a quarter of the size of its floats, so every pass repeats the
normalization and the fitting. `samples` ties the stages together.
"""
