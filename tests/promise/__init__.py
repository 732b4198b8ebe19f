"""Tests that hold the whole backend to eager. The other folders each test one layer."""
