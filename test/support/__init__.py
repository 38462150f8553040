"""What the tests share. Nothing in here is a test.

against_numpy   runs a function on ndarrays and on Arrays, and compares them
numpy_lines     does that for lines of NumPy code
any_values      a Hypothesis strategy for arrays of awkward values
slopes          checks gradients against finite differences
torch_cases     operations in llgrad's spelling and in PyTorch's
loop_programs   builds and runs programs of the loop stage
simulator       a device that interprets programs for NVIDIA's tensor cores
ptx             what their instructions mean
interrupts      presses Ctrl-C in the middle of a call
idx_files       writes small datasets in MNIST's format
"""
