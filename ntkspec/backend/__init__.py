"""How the library uses JAX: devices, meshes, scoped precision and compiled programs."""
