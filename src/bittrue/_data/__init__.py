"""Turn files, arrays and iterables into samples that fit a model's inputs.

A sample goes through these stages:

1. `sources`: a path, folder or glob gives files. Those, or Python objects, give a table with a column for each input.
2. `decoders`: each kind of file is decoded, and images are resized and cropped.
3. `samples`: arrays are normalized, get their input's axes and type, and fill a batch. They are split among
   calibration, the guard and verification.

`labels` reads the labels. `streams` has what is special to models that carry state from call to call.

A file is decoded on first use, and later passes read it from a temporary file (`samples.store`). That holds an image as
resized 8-bit pixels, a quarter of the size of its floats, so every pass repeats the normalization.
"""
