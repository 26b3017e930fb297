"""Gates: conditions on the data, the models that they admit and the calls that they make needless."""
