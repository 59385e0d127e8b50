"""`make tuning`: what `scaleguard tune` wins, against the best fix by hand and against train-doctor."""
