"""A score for each line of a corpus, and weights from those scores."""
