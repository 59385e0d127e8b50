"""`make bench`: what ScaleGuard costs, in time, memory and disk."""
