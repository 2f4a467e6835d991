"""The built-in certifiers. Each is a specification like a user's, and gets no other help."""
