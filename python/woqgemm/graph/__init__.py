"""What is known about graphs, whichever back end runs them. Nothing here generates code.

linears (with dequantization) finds the quantized linears of an FX graph, siblings groups those that
share x into jobs, and epilogues finds the work after a linear that its kernel can do. sharing has
the rule for siblings, which the programs in woqgemm.program follow too.
"""
