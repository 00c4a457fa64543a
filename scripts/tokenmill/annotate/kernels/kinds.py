"""What the kernels need to know about a character."""

# The quality counts see a character as a set of these bits.
SPACE = 1
LINE_BREAK = 2  # `str.splitlines` cuts here.
LETTER = 4
DIGIT = 8
IN_RUN = 16  # Letters, digits and combining marks form runs, which are never split.
IN_WORD = 32  # The character is not punctuation, so a token that holds it is a word.
SENTENCE_END = 64
DASH = 128  # This separates two runs wherever it stands between them.
DIVIDER = 256  # This separates two runs if it stands alone, and no digit follows.
APOSTROPHE = 512

# MinHash gives a character one of these roles.
GAP = 0
SPELLING = 1
NUMERAL = 2
ALONE = 3  # The script has no spaces, so the character is a word.
IGNORED = 4  # An accent or an invisible character neither ends a word nor changes it.
