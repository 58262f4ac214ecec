"""Why a network does not learn: checks that each try a cure on the tangent kernel."""
