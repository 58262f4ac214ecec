"""Counting what JAX compiles."""

import contextlib

import jax.monitoring

_EVENTS = ("jaxpr_to_mlir_module_duration", "backend_compile_duration")


@contextlib.contextmanager
def compilations():
    """Yields a list that gets an entry for each lowering and each compilation."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith(_EVENTS):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
