"""What passes between the user and the library: arguments in; warnings, tables and files out."""
