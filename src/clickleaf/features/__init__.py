"""What the trees and learners see: click rates, crosses, history, PageRank."""
