"""Study files: what the user asks for."""
