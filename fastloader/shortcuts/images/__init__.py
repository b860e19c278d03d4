"""Runs torchvision's and timm's transforms in C++, with their exact pixels and random numbers.

steps and geometry recognise transforms; fused makes one recipe of a run of them; pipeline applies
those to one image among the steps that stay Python; native plans whole batches.
"""
