"""Messages to tokens and back. No other package knows both."""
