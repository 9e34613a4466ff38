"""The softmax benchmark: its cases, its peers, and the jobs that race them."""
