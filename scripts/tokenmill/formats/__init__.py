"""The byte layouts that tokenmill stores: shards, sidecars, receipts, fates, .bin/.idx and MDS."""
