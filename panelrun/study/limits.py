"""How large a study may be. Each limit is far above real use; past it, loading refuses at once."""

MB = 1_000_000

STUDY_FILE_BYTES = 1 * MB
STUDY_VALUES = 200_000  # with every YAML alias written out
STUDY_CHARACTERS = 20 * MB  # likewise
NESTING = 50  # in the study file, in a JSON table and in a hook's result

FILE_BYTES = 2_000 * MB  # one file, a whole folder, or an unpacked workbook
SOURCE_FILE_BYTES = 10 * MB  # a hook or a prompt template
ATTACHMENT_BYTES = 20 * MB  # one image or PDF
FOLDER_FILES = 200_000
TABLE_ROWS = 20_000_000
TABLE_COLUMNS = 2_000
TABLE_CELLS = 200_000_000
SPARSE_SHEET_CELLS = 5_000_000  # up to the farthest value of a worksheet that is nearly all empty
ROWS_ABOVE_HEADER = 50  # further down, the study names `header_row`

TEMPLATE_TAGS = 10_000
TEMPLATE_STEPS = 1_000_000  # values printed and turns of a loop, for one message
MESSAGE_CHARACTERS = 50 * MB  # that a template makes

MODELS = 1_000
CONDITIONS = 10_000  # in one stage
PLANNED_CALLS = 20_000_000
MAX_USD = 1_000_000
MAX_TURNS = 1_000
EXAMPLES = 10_000  # in one prompt

# Processor time, not clock time, and a million times the usual need: a busy machine changes no result.
REGEX_SECONDS = 1.0
REGEX_CHARACTERS = 200_000  # with each repeat written out
