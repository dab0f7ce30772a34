"""The process and its machine: back ends, transfers, the random stream and files."""
