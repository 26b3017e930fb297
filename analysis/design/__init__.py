"""What the design implies for each estimate. It is learnt by running the study's tables on altered replies."""
