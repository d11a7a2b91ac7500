"""`--engine`: an engine that the user built, as a configuration of a comparison."""
