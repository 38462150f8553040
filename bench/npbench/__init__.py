"""NPBench (github.com/spcl/npbench), from a checkout that the user supplies."""
