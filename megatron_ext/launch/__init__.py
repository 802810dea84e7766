"""The processes of a job: their ranks, their machine, and how they find each other."""
