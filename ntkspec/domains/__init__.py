"""The sphere, the cube and the torus: samples, quadrature rules, harmonics, multiplicities."""

from ntkspec.domains.cube import Hypercube
from ntkspec.domains.sphere import Sphere
from ntkspec.domains.torus import Torus

Domain = Sphere | Hypercube | Torus


def require_domain(domain: object) -> None:
    """Refuses anything but a domain."""
    if not isinstance(domain, Domain):
        raise TypeError(f"domain={domain!r} must be a Sphere(d), a Hypercube(d) or a Torus(d)")


__all__ = ["Domain", "Hypercube", "Sphere", "Torus", "require_domain"]
