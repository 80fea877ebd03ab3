"""File formats. The CSV modules do not import torch."""
