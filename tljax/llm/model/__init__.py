"""The language model as a pure function. It knows neither files nor text."""
