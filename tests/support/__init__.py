"""What the tests share: a model builder, the peers, and generated cases."""
