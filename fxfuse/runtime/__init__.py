"""Makes a planned graph callable: its host function, specialisations and cache."""
