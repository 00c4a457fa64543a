"""The sample in other trainers' formats. Several jobs each write some of a format's files."""
