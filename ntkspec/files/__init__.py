"""Results to and from files: a record for each saved class, and the migrations between formats."""
