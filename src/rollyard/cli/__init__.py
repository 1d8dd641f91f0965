"""The command line: arguments in, tables out. Commands import what they need, so that help is quick."""
