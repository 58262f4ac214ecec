"""Changes to a loss, made from its kernel, under which its slow parts are learnt sooner."""
