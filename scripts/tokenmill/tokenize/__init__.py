"""The stage that turns documents into shards of token ids."""
