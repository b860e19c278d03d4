"""Makes Pillow's own operations faster in worker processes, with the same bits.

pictures describes pixels that are yet to be computed; late lets an image hold such a description
until its pixels are asked for; calls has a row for each operation; shortcut puts those in place.
"""
