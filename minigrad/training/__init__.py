"""What a training loop needs: batches, and gradients averaged over MPI."""
