"""What is drawn of a circuit, and where each box and arrow goes."""
