"""Brings the planned records into memory: `blocks` fetches and decodes, `shelf` holds, `prefetch` runs ahead."""
