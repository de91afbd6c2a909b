"""The mixers and the layers that they are made of."""
