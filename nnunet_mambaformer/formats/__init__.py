"""Readers for the files and directories of nnU-Net. Independent of torch."""
