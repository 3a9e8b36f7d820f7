"""Fixed sparse linear maps and their transposes, which every op with winners or members comes down to."""
