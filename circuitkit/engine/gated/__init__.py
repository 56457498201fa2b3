"""The gated passes: each part gives so much of its difference from the replacement as its gate says.

Autograd can follow them, to the gates and to the replacements, and a gate may differ from token to token.
"""
