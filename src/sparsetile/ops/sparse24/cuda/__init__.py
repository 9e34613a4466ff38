"""The kernels of the Hopper and portable back ends, which read the same packed weight and share their epilogue."""
