"""Discovery methods. Each is a `Method` in a file of `methods`."""

from circuitkit.discovery.method import Method
from circuitkit.registry import records

METHODS = {method.name: method for method in records(f"{__name__}.methods", Method)}
