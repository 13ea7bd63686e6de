"""Following each sample's values forward through the operators, to see that they stay apart."""
